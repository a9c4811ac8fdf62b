# zoo fit --config readable_tree --data WineDataModule
# A tree to print and follow by hand: at most 16 leaves, and 3 columns in a question.
model:
  class_path: zoo.SoftDecisionTree
trainer:
  callbacks:
    - class_path: zoo.callbacks.TreeDeepening
      init_args:
        max_leaves: 16
    - class_path: zoo.callbacks.Pruning
      init_args:
        max_features: 3
