"""Nodes in network namespaces, on links with a real rate limit. These need root."""
