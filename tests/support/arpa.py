"""Random n-gram models, and their scores by the definition.

A model maps each n-gram, a tuple of words with the oldest first, to its log10 probability and back-off weight.
The weight is None where the file has no such column.
"""

import random
from pathlib import Path


def write(path, words, order, seed):
    """Writes a random ARPA file, and returns its model."""
    model = random_model(words, order, seed)
    Path(path).write_text(text(model), encoding="utf-8")
    return model


def random_model(words, order, seed):
    """`words` and the three special ones. Every prefix is there, as KenLM demands, but a few suffixes are pruned."""
    rng = random.Random(seed)
    words = list(dict.fromkeys(words))
    ngrams = [(word,) for word in dict.fromkeys(["<unk>", "<s>", "</s>", *words])]
    model = {}
    for n in range(1, order + 1):
        for ngram in ngrams:
            backoff = round(rng.uniform(-1, 0), 4) if n < order and rng.random() < 0.7 else None
            model[ngram] = (-99.0 if ngram == ("<s>",) else round(rng.uniform(-4, -0.1), 4), backoff)
        followers = {}
        for ngram in ngrams:
            if ngram[-1] not in ("<s>", "<unk>"):
                followers.setdefault(ngram[:-1], []).append(ngram[-1])
        contexts = [ngram for ngram in ngrams if ngram[-1] != "</s>" and ngram[1:] in followers]
        drawn = rng.choices(contexts, k=8 * len(words)) if contexts else []
        ngrams = sorted({(*c, rng.choice(followers[c[1:]] if rng.random() < 0.95 else words)) for c in drawn})
    return model


def text(model):
    orders = range(1, max(map(len, model)) + 1)
    sections = {n: [line(ngram, *model[ngram]) for ngram in model if len(ngram) == n] for n in orders}
    header = "".join(f"ngram {n}={len(lines)}\n" for n, lines in sections.items())
    body = "".join(f"\n\\{n}-grams:\n" + "".join(lines) for n, lines in sections.items())
    return f"\\data\\\n{header}{body}\n\\end\\\n"


def line(ngram, probability, backoff):
    return f"{probability}\t{' '.join(ngram)}" + ("\n" if backoff is None else f"\t{backoff}\n")


def parse(path):
    """The model in a file as tidy as those of `write`. Of a repeated n-gram the first counts."""
    model = {}
    for row in Path(path).read_text(encoding="utf-8").split("\n"):
        if "\t" in row:
            probability, words, *backoff = row.split("\t")
            model.setdefault(tuple(words.split(" ")), (float(probability), float(backoff[0]) if backoff else None))
    return model


def score(model, context, word):
    """log10 P(word | context). The context has its oldest word first, and may be of any length."""
    ngram = tuple(each if (each,) in model else "<unk>" for each in (*context, word))
    total = 0.0
    while ngram not in model and len(ngram) > 1:
        total += model.get(ngram[:-1], (0, 0))[1] or 0
        ngram = ngram[1:]
    return total + model.get(ngram, (-100, None))[0]
