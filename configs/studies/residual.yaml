# zoo reproduce residual
# New hidden units fitted to the residual, against random ones.
sets: [iris, wine, digits]
settings:
  estimator: GALClassifier
  activation: sigmoid
  optimizer: sgd
  lr: 0.01
  schedule: constant
  regularization: 0
  batch_size: 32
  max_epochs: 150
  max_hidden: 50
  prune: false
  growth_policy: threshold
  val_fraction: 0.2
arms:
  random: {growth_init: random}
  residual: {growth_init: residual}
columns: {score: accuracy, size: hidden units}
f_test: [residual, random]
reference:
  iris:
    random: {score: 0.936 ± 0.046, size: 17.2 ± 2.4}
    residual: {score: 0.956 ± 0.037, size: 6.9 ± 1.5}
  wine:
    random: {score: 0.985 ± 0.015, size: 6.3 ± 2.2}
    residual: {score: 0.985 ± 0.015, size: 4.3 ± 0.5}
  digits:
    random: {score: 0.949 ± 0.013, size: 7.5 ± 0.6}
    residual: {score: 0.928 ± 0.015, size: 5.7 ± 0.5}
reference_p: {iris: 0.181, wine: 0.633, digits: 0.0012}
