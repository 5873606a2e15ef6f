def reward(sample):
    return sum(sample.tokens) % 3
