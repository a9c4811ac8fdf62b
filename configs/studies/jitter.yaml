# zoo reproduce jitter
# How much noise a tree's new children need.
sets: [iris, wine, digits]
settings:
  estimator: SoftTreeClassifier
  lr: 0.01
  schedule: constant
  regularization: 0
  balance: 0.001
  batch_size: 64
  max_epochs: 150
  prune: false
  growth_policy: validation
  val_fraction: 0.1
  max_depth: 4
arms:
  jitter 0: {jitter: 0}
  jitter 0.05: {jitter: 0.05}
  jitter 0.2: {jitter: 0.2}
  jitter 0.5: {jitter: 0.5}
  from scratch: {grow: false, depth: 4}
f_test: [jitter 0.2, jitter 0]
reference:
  iris:
    jitter 0: {score: 0.762 ± 0.103}
    jitter 0.05: {score: 0.942 ± 0.041}
    jitter 0.2: {score: 0.942 ± 0.044}
    jitter 0.5: {score: 0.938 ± 0.050}
    from scratch: {score: 0.958 ± 0.032}
  wine:
    jitter 0: {score: 0.786 ± 0.145}
    jitter 0.05: {score: 0.979 ± 0.020}
    jitter 0.2: {score: 0.979 ± 0.020}
    jitter 0.5: {score: 0.983 ± 0.018}
    from scratch: {score: 0.978 ± 0.016}
  digits:
    jitter 0: {score: 0.369 ± 0.035}
    jitter 0.05: {score: 0.917 ± 0.034}
    jitter 0.2: {score: 0.921 ± 0.027}
    jitter 0.5: {score: 0.917 ± 0.027}
    from scratch: {score: 0.925 ± 0.029}
reference_p: {iris: 0.0596, wine: 0.0097, digits: < 0.0001}
