"""The frozen config, its flags and variables, and the rules that it must satisfy at start-up."""
