"""Clinical types and rules. Imports no torch, pydicom or SQLAlchemy."""
