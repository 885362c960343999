def variety(sources, candidates):
    return [len(set(text.split())) - len(text.split()) / 4 for text in candidates]
