"""Seeded selections that cover every input and parameter of the `topk` model."""

import torch


def selections(seed=0):
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.int32)

    scores = torch.randn(5, 300, generator=generator)
    special = scores.round()
    special[0, ::7], special[1, ::5], special[2] = torch.nan, torch.inf, -torch.inf
    lengths = torch.tensor([0, -1, 15, 17, 290], dtype=torch.int32)
    plain = {"scores": scores, "lengths": None, "k": 16}
    windowed = {**plain, "lengths": lengths}
    return [
        plain,
        windowed,
        {**plain, "scores": scores[:2, :41]},
        {**plain, "scores": scores[:0]},
        {**plain, "scores": scores[:, :0]},
        {**plain, "scores": special},
        {**plain, "scores": special, "tie_break": "large"},
        {**plain, "scores": scores.bfloat16()},
        {**plain, "scores": scores[:, :299].half(), "lengths": lengths.long()},
        {**plain, "row_starts": integers(0, 300, 5)},
        {**windowed, "row_starts": integers(0, 10, 5), "keep_first": 2, "keep_last": 3},
        {**windowed, "offsets": integers(0, 1000, 5)},
        {**windowed, "page_table": integers(0, 99, 5, 5)},
        {
            **plain,
            "page_table": integers(0, 99, 2, 19),
            "page_size": 16,
            "table_rows": integers(0, 2, 5),
        },
        {"scores": torch.randn(9, 40_000, generator=generator), "lengths": None, "k": 2048},
    ]
