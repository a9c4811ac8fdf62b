# zoo reproduce hard_export
# How often the hard tree agrees with the soft one, and how much faster it is.
sets: [wine]
settings:
  estimator: SoftTreeClassifier
  lr: 0.01
  schedule: constant
  regularization: 0
  balance: 0.001
  batch_size: 64
  max_epochs: 150
  prune: false
arms:
  depth 4: {grow: false, depth: 4}
measure: hard_export
columns: {agreement: agreement, min agreement: worst fold, speedup: times as fast}
reference:
  wine:
    depth 4: {agreement: 0.998, min agreement: 0.971, speedup: about 4}
