import pytest

from tgd.runtime.address import Address
from tgd.runtime.settings import split_hosts


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("gpu1", "tgd://gpu1:7470"),
        (" gpu1.lab:80\n", "tgd://gpu1.lab:80"),
        ("tgd://192.0.2.1:7471/", "tgd://192.0.2.1:7471"),
        ("[::1]:9", "tgd://[::1]:9"),
        ("::1", "tgd://[::1]:7470"),
        ("/run/tgd.sock", "ipc:///run/tgd.sock"),
    ],
)
def test_addresses_as_people_type_them(typed, printed):
    assert str(Address.parse(typed)) == printed
    assert Address.parse(printed) == Address.parse(typed)


@pytest.mark.parametrize("typed", ["", "a b", "gpu:port", "gpu:65536", "http://gpu", "ipc://", "a;b"])
def test_what_is_no_address(typed):
    with pytest.raises(ValueError, match="not an address"):
        Address.parse(typed)


def test_a_list_of_hosts_keeps_choices_of_devices_together():
    assert split_hosts(" a#0,2, b ,,c#1,") == ["a#0,2", "b", "c#1"]
