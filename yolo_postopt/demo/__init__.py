"""The `demo` command, with its model, its synthetic images and a client for its export."""
