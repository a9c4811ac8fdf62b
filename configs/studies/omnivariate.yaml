# zoo reproduce omnivariate
# Choosing each split by accuracy, against choosing it by a test of significance.
sets: [breast_cancer, digits]
settings:
  estimator: OmnivariateTreeClassifier
  growth_policy:
    ThresholdPolicy: {max_error: 0, check_every: 1, all_at_once: true}  # split every impure leaf
  max_depth: 3
  max_epochs: 4
arms:
  accuracy: {selection: accuracy}
  test: {selection: test}
measure: tree_nodes
columns: {score: accuracy, nodes: nodes}
f_test: [accuracy, test]
reference:
  breast_cancer:
    accuracy: {score: 0.971 ± 0.020, nodes: 4.7 ± 1.8}
    test: {score: 0.958 ± 0.016, nodes: 7.0 ± 1.9}
  digits:
    accuracy: {score: 0.599 ± 0.036, nodes: 12.2 ± 1.0}
    test: {score: 0.596 ± 0.055, nodes: 13.7 ± 1.4}
