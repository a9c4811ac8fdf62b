# zoo fit --config knn --data DigitsDataModule
# Distance-weighted nearest neighbours. With --model.condense true it stores only the rows that it needs.
model:
  class_path: zoo.WeightedKNN
