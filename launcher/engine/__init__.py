"""The only package that imports DeepSpeed. Every workaround for it lives here."""
