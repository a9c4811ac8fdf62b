"""What a model minimises: the likelihood of its task, and how much weighted rows tell."""
