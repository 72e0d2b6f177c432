"""From a user's files to prepared shards, and from those to the batch for a step."""
