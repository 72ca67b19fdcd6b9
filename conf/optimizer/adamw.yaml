# AdamW with warm-up and cosine decay.
schedule: cosine
