import pytest

from tgd.cli.admission import add
from tgd.client.cluster.hosts import Host
from tgd.runtime.address import Address
from tgd.runtime.keys.tokens import Token, new_secret
from tgd.runtime.settings import split_hosts


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("gpu1", "tgd://gpu1:7470"),
        (" gpu1.lab:80\n", "tgd://gpu1.lab:80"),
        ("tgd://192.0.2.1:7471/", "tgd://192.0.2.1:7471"),
        ("[::1]:9", "tgd://[::1]:9"),
        ("::1", "tgd://[::1]:7470"),
        ('"TGD://GPU1.Lab:80"', "tgd://gpu1.lab:80"),
        ("\ufeff“ gpu1 : 80 ”\r\n", "tgd://gpu1:80"),
        ("<[FE80::1%enP1]:9>", "tgd://[fe80::1%enP1]:9"),
        ("'IPC:///run/My Tgd.sock'", "ipc:///run/My Tgd.sock"),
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
    assert split_hosts("\"a#0,2\", 'b'") == split_hosts('"a#0,2,b"') == ["a#0,2", "b"]


@pytest.mark.parametrize("form", ['"{}#1"', "`{}` #1", " '{}'#1\n", "<{}>#1"])
def test_an_invitation_or_an_alias_as_it_is_pasted(form, tmp_path, monkeypatch):
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    token = Token(new_secret(), new_secret())
    add("gpu1", form.removesuffix("\n").replace("#1", "").format(invitation := f"TGD://GPU1.lab:80/{token.reveal()}"))
    for text, name in ((invitation, "tgd://gpu1.lab:80"), ("GPU1", "gpu1")):
        assert Host.parse(form.format(text)) == Host(name, Address("gpu1.lab", 80), token, (1,))
