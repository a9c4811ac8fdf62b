# zoo reproduce gain
# The gain rule with its defaults, for the network and for the tree.
sets: [iris, wine, digits, vehicle, segment, satimage]
arms:
  network: {estimator: GALClassifier}
  tree: {estimator: SoftTreeClassifier}
columns: {score: accuracy, size: units or leaves}
