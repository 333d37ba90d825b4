"""The chest radiograph model, and the input check that precedes every chest answer."""
