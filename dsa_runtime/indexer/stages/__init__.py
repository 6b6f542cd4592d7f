"""The stages that a plan is made of. A stage does its work and makes no choice about others."""
