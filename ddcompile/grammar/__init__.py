"""The language's Lark grammar, shipped as package data, and its rules for names."""
