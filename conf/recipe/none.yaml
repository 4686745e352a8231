# @package _global_
# What is trained without a recipe.
defaults:
  - override /separator: five
  - override /prior: neural
