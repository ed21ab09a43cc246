"""Damaged input gives a sound log or a DataError. Set FUZZ_ROUNDS to search for longer."""

import json
import os
import random
import re

import numpy as np
import pandas as pd
import pytest
import test_reading_events as events
import test_reading_tables as tables

from bayesclick.data.readers.source import read_log, scan_log
from bayesclick.errors import DataError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "6"))
SEED = os.environ.get("FUZZ_SEED", "0")

WORDS = [
    *("", " ", "\t", "\n", "\r", ",", ";", '"', "'", "\\", "{", "[", "]", "é", "\ufeff", "\u0663"),
    *(
        "0",
        "-1",
        "1.5",
        "1,5",
        "1e999",
        "nan",
        "inf",
        "007",
        "0x1",
        "9" * 19,
        "9" * 400,
        "2147483647",
    ),
    *("total", "--", "$", "%", "1,000", "impressions", "mask", "user", "_source", "'=", "a b"),
    *("null", "true", "Q", "C", "M", "T", "page", "doc", "click", "time", "\\ud800", "\\u0000"),
]
VALUES = [
    *(None, True, 0, -1, 1.5, 2**31 - 1, 2**63, 10**30, 1e300, float("nan"), *WORDS),
    *([], [None], [1, "a"], [[1]], [{}], {}, {"index": "x"}, {"doc": 1}, {"a": 1, "A": 2}, {"": 1}),
    *("9999-99-99", "2024-01-01T00:00:00+99:99", "2024-01-01 Mars/Base", "infinity", "9999-12-31"),
]
RECORDS = {
    "ubi": events.UBI,
    "ubi hit lists": [record for records in events.WRITERS.values() for record in records],
    "metarank": events.METARANK,
    "jsonl masked": [{"query": [4], "doc": [1, 0], "click": [0, 1], "mask": [1, 0], "user": 2}] * 3,
    "jsonl totals": [{"query": "a", "doc": 1, "position": 1.5, "impressions": 9, "clicks": 2}] * 3,
    "jsonl": [
        {"page": 1, "query": "a", "doc": 7, "rank": 0, "click": 1, "time": 5, "user": {"os": "x"}},
        {"page": 1, "query": "a", "doc": 8, "rank": 1, "click": 0, "time": 5, "price": 0.5},
        {"page": 2, "query": "b", "doc": 8, "rank": 1, "click": 0, "satisfied": 1},
    ],
    "jsonl lists": [{"query": "a", "doc": [1, 2], "click": [0, 1], "price": [0.5, 1], "n": 2}] * 3,
}
FILES = {
    "csv": tables.CLEAN.encode(),
    "csv quoted": tables.VARIANTS["quoted"].encode(),
    "csv clicks": b"search,sku,rank,click,satisfied\n8,2,1,1,0\n3,1,0,2,1\n",
    "csv impressions": events.IMPRESSIONS.to_csv(index=False).encode(),
    "csv totals": b"Report\nKeyword,Ad,Impr.,Clicks,CTR,Position,Cost\n"
    b'total gym,a,"1,109",3,3.2%,1.5,$2\n'
    b"hat,b,20,--,--,2,$1.50\nTotal: all,--,1129,3,1%,2,$3\n",
    "parquet": tables.EXPECTED.to_parquet(compression=None),
    "yandex": events.YANDEX.encode(),
    "yandex-personalized": events.PERSONALIZED.encode(),
    "clickmodels": b'x\tq\t1\t0.5\t["a","b"]\t[false,true]\t[0,2]\n'
    b'x\tq\t1\t0\t{"0":"c"}\t{}\t{"0":1}\n',
    **{name: "\n".join(map(json.dumps, each)).encode() for name, each in RECORDS.items()},
}


def with_bytes_damaged(data, chance):
    pieces = re.findall(rb"\w+|\W", data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(pieces))
        others = [chance.choice(WORDS).encode()] * 3 + [chance.choice(pieces), pieces[at] * 2]
        pieces[at] = chance.choice([*others, chance.randbytes(len(pieces[at]))])
    return b"".join(pieces if chance.random() < 0.9 else pieces[:at])


def with_values_replaced(value, chance):
    if chance.random() < 0.03:
        return chance.choice(VALUES)
    if isinstance(value, dict):
        return {
            chance.choice(WORDS) if chance.random() < 0.02 else key: with_values_replaced(v, chance)
            for key, v in value.items()
        }
    return [with_values_replaced(v, chance) for v in value] if isinstance(value, list) else value


def assert_sound(path, format, options):
    try:
        log = read_log(path, format, **options)
    except DataError as error:
        assert "\n" not in str(error)
        return
    frame = log.to_pandas()
    assert len(frame) == log.starts[-1] == len(log.features)
    assert frame["page"].nunique() == len(log)
    assert not frame.duplicated(["page", "rank"]).any()
    assert frame[["page", "query", "doc"]].notna().all(axis=None)
    assert log.rank.min() >= 1
    assert all(count > 0 for count in log.report.values())
    assert "ClickLog" in log._repr_html_()
    assert all(x is None or len(x) == len(log) for x in (log.users(), log.sessions(), log.times()))
    try:
        assert sum(map(len, log.split(0.5))) == len(log)
        streamed = [chunk.source_rows for chunk in scan_log(path, format, **options).chunks(2)]
    except DataError:  # one page, a time that is no time, or a number that is ambiguous alone
        return
    assert len(set(np.concatenate(streamed))) == sum(map(len, streamed)) == len(frame)


@pytest.mark.parametrize("name", FILES)
def test_damaged_files(tmp_path, name):
    path = tmp_path / "log"
    for number in range(ROUNDS):
        chance = random.Random(f"{SEED} {name} {number}")
        if name in RECORDS and number % 3:
            records = [
                {key: with_values_replaced(value, chance) for key, value in record.items()}
                for record in RECORDS[name]
            ]
            path.write_text("\n".join(map(json.dumps, records)))
        else:
            path.write_bytes(with_bytes_damaged(FILES[name], chance))
        if name == "csv clicks":
            assert_sound(events.IMPRESSIONS, None, {"clicks": path, **events.NAMES})
        elif name == "csv impressions":
            clicks = pd.DataFrame({"search": [8], "sku": [2]})
            assert_sound(path, None, {"clicks": clicks, **events.NAMES})
        else:
            assert_sound(path, name.split()[0], {})
