# zoo fit --config gal_ensemble --data SatimageDataModule
# Networks that grow side by side while their out-of-fold loss falls: the most accurate model.
model:
  class_path: zoo.GALEnsemble
trainer:
  callbacks:
    - class_path: zoo.callbacks.UnitInsertion
    - class_path: zoo.callbacks.Pruning
