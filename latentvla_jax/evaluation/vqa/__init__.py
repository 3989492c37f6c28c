"""Visual question answering (VQA) benchmarks: parsing of replies, and one module of metrics for each benchmark."""
