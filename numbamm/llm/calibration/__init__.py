"""Quantizing a model a layer at a time, by what each matrix does to the tokens of a text."""
