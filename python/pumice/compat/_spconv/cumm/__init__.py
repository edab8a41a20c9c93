"""The one module of cumm that spconv's users import."""
