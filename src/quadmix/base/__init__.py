"""Small things that every stage uses: names, sizes, messages, progress, secrets and seeded hashing."""
