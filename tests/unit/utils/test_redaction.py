"""No credential of a URL survives redaction, and nothing else changes."""

import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yolo_postopt.utils.redaction import redact_credentials

URL_FORMS = (
    "postgresql://user:{}@host:5432/db",
    "https://{}@host/a.pt",
    "https://host/a.yaml?X-Amz-Signature={}",
    "https://host/a.yaml?access_token={}&b=1",
    "https://host/a?{}",
    "https://host/a?by=me@corp&sig={}",
    "ray://u:{0}@host?key={0}",
    "sqlite:////data/a.db?key={}",
    "https:/user:{}@host/a",
)
CONTEXTS = ("{}", "cannot open {}: refused", "data='{}' split=test", '{{"data": "{}"}}', "<code>{}</code>", "{0},{0}")


@settings(max_examples=400)
@given(st.sampled_from(URL_FORMS), st.sampled_from(CONTEXTS), st.text(string.punctuation + "a1é", max_size=4))
def test_redaction_removes_planted_secret(form, context, infix):
    text = redact_credentials(context.format(form.format(f"PLANTED{infix.replace('</', '')}SECRET")))
    assert "PLANTED" not in text and "SECRET" not in text
    assert redact_credentials(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("data='http://me:pw@h/a.yaml?sig=1' split=test", "data='http://***@h/a.yaml?***' split=test"),
        ("postgresql://me:two words@h/db", "postgresql://***@h/db"),
        ('open x://me:p@ssword@h: no host "ssword@h"', 'open x://***@h: no host "***@h"'),
        (
            "Max retries exceeded with url: /a.yaml?sig=1 (refused)",
            "Max retries exceeded with url: /a.yaml?*** (refused)",
        ),
    ],
)
def test_redaction_keeps_the_rest_of_the_text(text, expected):
    assert redact_credentials(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "sqlite:////home/me@corp/mlflow.db",
        "models:/line@best",
        "groups=(?P<a>.*?)_",
        "See http://h/a. Done?",
        "http://h:5000: no models:/a@b",
    ],
)
def test_redaction_keeps_text_without_credentials(text):
    assert redact_credentials(text) == text
