# zoo fit --config soft_forest --data SatimageDataModule
# Soft trees grown side by side, with their predictions averaged.
model:
  class_path: zoo.SoftForest
trainer:
  callbacks:
    - class_path: zoo.callbacks.TreeDeepening
    - class_path: zoo.callbacks.Pruning
