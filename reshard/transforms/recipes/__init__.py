"""Recipes: changes of names and shapes, written as data and run in either direction."""
