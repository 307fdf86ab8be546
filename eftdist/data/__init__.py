"""From a source of documents to the rows of each step."""
