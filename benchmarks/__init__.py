import os

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # in a namespace, the store warns that it has no host name
