from ilod.data import class_key


def test_class_key():
    assert class_key(" CAFE\u0301\u00a0") == class_key("café")
    assert class_key("Straße") == class_key("STRASSE")
    assert len({class_key(name) for name in ("café", "cafe", "a b", "a_b", "ab")}) == 5
