"""The model. protocol.py says what training needs of one, and transformer.py defines ours."""
