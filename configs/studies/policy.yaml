# zoo reproduce policy
# Growing on training error, against growing when validation stalls.
sets: [iris, wine, digits, vehicle, segment, satimage]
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
  val_fraction: 0.2
arms:
  threshold random: {growth_policy: threshold, growth_init: random}
  threshold residual: {growth_policy: threshold, growth_init: residual}
  validation random: {growth_policy: validation, growth_init: random}
  validation residual: {growth_policy: validation, growth_init: residual}
columns: {score: accuracy, size: hidden units}
reference:
  iris:
    threshold random: {score: 0.936 ± 0.046, size: 17.2}
    threshold residual: {score: 0.956 ± 0.037, size: 6.9}
    validation random: {score: 0.898 ± 0.044, size: 9.1}
    validation residual: {score: 0.947 ± 0.033, size: 11.5}
  wine:
    threshold random: {score: 0.985 ± 0.015, size: 6.3}
    threshold residual: {score: 0.985 ± 0.015, size: 4.3}
    validation random: {score: 0.981 ± 0.017, size: 8.8}
    validation residual: {score: 0.978 ± 0.016, size: 12.2}
  digits:
    threshold random: {score: 0.949 ± 0.013, size: 7.5}
    threshold residual: {score: 0.928 ± 0.015, size: 5.7}
    validation random: {score: 0.878 ± 0.035, size: 5.3}
    validation residual: {score: 0.894 ± 0.046, size: 6.3}
  vehicle:
    threshold random: {score: 0.786 ± 0.027, size: 31.9}
    threshold residual: {score: 0.803 ± 0.026, size: 32.0}
    validation random: {score: 0.714 ± 0.035, size: 6.0}
    validation residual: {score: 0.775 ± 0.031, size: 7.9}
  segment:
    threshold random: {score: 0.940 ± 0.012, size: 8.9}
    threshold residual: {score: 0.942 ± 0.012, size: 6.7}
    validation random: {score: 0.900 ± 0.023, size: 5.2}
    validation residual: {score: 0.909 ± 0.025, size: 5.1}
  satimage:
    threshold random: {score: 0.883 ± 0.009, size: 30.0}
    threshold residual: {score: 0.892 ± 0.010, size: 17.5}
    validation random: {score: 0.857 ± 0.008, size: 7.1}
    validation residual: {score: 0.872 ± 0.010, size: 9.2}
