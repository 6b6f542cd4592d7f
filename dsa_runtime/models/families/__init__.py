"""One file for each family of models: its description, and the design of its front end."""
