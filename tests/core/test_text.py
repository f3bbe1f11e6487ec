from functools import partial
from urllib.parse import quote

import pytest

from stepfleet.core.text import cut, describe, one_line, printable, redact, storable


@pytest.mark.parametrize("control", ["\x1b", "\r", "\x07", "\x00", "\x9b", "\u202e", "\u2028", "\ud800"])
def test_control_codes_are_spelt_out(control):
    assert printable(f"a{control}b").isprintable()
    assert one_line(f"a\n{control}\tb").isprintable()


def test_other_scripts_and_line_breaks_are_kept():
    assert printable("注文\n\tطلب 🙂") == "注文\n\tطلب 🙂"
    assert storable("é\ud800") == "é\ufffd"


@pytest.mark.parametrize(
    "text",
    [
        "redis://:hunter2@db",
        "rediss+cluster://ann:a@hunter2@db:1,db:2",
        "redis://db?password=hunter2&db=1",
        "redis+sentinel://db/main?sentinel_password=hunter2",
        "Authorization: Bearer hunter2",
        "sk-ant-api03-hunter2",
        "the value env-hunter2 was refused",
    ],
)
def test_secrets_are_taken_out(text, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "env-hunter2")
    assert "hunter2" not in redact(text) + describe(ValueError(text))


@pytest.mark.parametrize("limit", [100, 101, 102, 103])
def test_a_cut_fits_and_splits_no_character(limit):
    short = cut("🙂" * 1000, limit)
    assert len(short.encode()) <= limit
    assert short.startswith("🙂") and short.endswith("🙂") and "truncated" in short


@pytest.mark.parametrize("value", ["hunter2-abc\n", "hunter2\\abc", "hunter2+a/b==", "--KEY--\nhunter2\n--END--"])
@pytest.mark.parametrize("spell", [str, str.strip, repr, quote, partial(quote, safe="")])
def test_a_secret_is_taken_out_however_it_is_spelt(value, spell, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", value)
    assert "hunter2" not in redact(f"sent {spell(value)}")


def test_a_port_is_not_taken_for_a_password():
    url = "https://shop.example:8443/users/bob@example.com"
    assert redact(f"{url} redis://ann:123/x@db") == f"{url} redis://ann:***@db"
