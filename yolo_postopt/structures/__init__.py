"""The data types that all other layers exchange."""
