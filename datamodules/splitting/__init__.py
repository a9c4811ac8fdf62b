"""Which rows are held out, and making sure that none of them is trained on."""
