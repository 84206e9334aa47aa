"""Running a TransformerLens model on the token tree. The only package that imports transformer_lens."""
