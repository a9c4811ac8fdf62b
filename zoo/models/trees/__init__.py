"""What the soft tree, the forest and the mixture share: topology, routing and the search over leaves."""
