# zoo fit --config soft_tree --data DigitsDataModule
# A soft decision tree that splits the leaves that pay, and prunes those that do not.
model:
  class_path: zoo.SoftDecisionTree
trainer:
  callbacks:
    - class_path: zoo.callbacks.TreeDeepening
    - class_path: zoo.callbacks.Pruning
