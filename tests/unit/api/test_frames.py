"""The short way for text frames gives what the library alone would."""

from hypothesis import example, given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from boxd.api.frames import ShortTextReader, text_frames
from tests.unit.relay.test_exchange import pieces

texts = st.text() | st.sampled_from([125, 126, 1024, 1025, 65535, 65536]).map("x".__mul__)
payloads = texts.map(str.encode) | st.binary()
kinds = st.sampled_from([Opcode.TEXT, Opcode.TEXT, Opcode.TEXT, Opcode.BINARY, Opcode.CONT])
data_frames = st.builds(Frame, kinds, payloads, st.sampled_from([True, True, False]))
frames = data_frames | st.builds(Frame, st.just(Opcode.PING), st.binary(max_size=125))
on_the_wire = frames.map(lambda frame: frame.serialize(mask=True)) | st.sampled_from([b"\x81\x01a", b"\xc1\x80mask"])


def taken(arrivals, feed):
    library, found = Protocol(Side.SERVER, max_size=None), []
    for piece in (piece for data in arrivals for piece in feed(data)):
        if library.parser_exc:
            break
        if isinstance(piece, str):
            found.append(Frame(Opcode.TEXT, piece.encode()))
        else:
            library.receive_data(piece)
            found += library.events_received()
    return found, str(library.parser_exc)


@given(st.lists(on_the_wire), st.lists(st.integers(0, 300) | st.integers(0, 200_000)))
@example([Frame(Opcode.TEXT, b"a", fin).serialize(mask=True) for fin in (False, True)], [])
def test_any_frames_cut_anywhere_mean_what_they_do_to_the_library(sent, cuts):
    arrivals = pieces(b"".join(sent), cuts)
    assert taken(arrivals, ShortTextReader().feed) == taken(arrivals, lambda data: [data])


@settings(max_examples=30, deadline=None)
@given(st.integers(65_537, 65_545), st.booleans(), st.lists(st.integers(0, 20) | st.integers(0, 70_000)))
def test_a_long_frame_reaches_the_library_as_fragments_of_the_same_message(size, is_whole, cuts):
    payload = (bytes(range(251)) * 300)[:size]
    sent = [Frame(Opcode.BINARY, payload, is_whole), *([] if is_whole else [Frame(Opcode.CONT, payload)])]
    data = b"".join(frame.serialize(mask=True) for frame in sent)

    found, error = taken(pieces(data, [100, *cuts]), ShortTextReader(2**20).feed)
    assert error == "None"
    assert b"".join(frame.data for frame in found) == payload * len(sent)
    assert [frame.opcode for frame in found] == [Opcode.BINARY] + [Opcode.CONT] * (len(found) - 1)
    assert [frame.fin for frame in found] == [False] * (len(found) - 1) + [True]
    assert len(found) > len(sent)


def test_whole_texts_take_the_short_way():
    data = b"".join(Frame(Opcode.TEXT, text.encode()).serialize(mask=True) for text in ("天気", "x" * 200))
    assert list(ShortTextReader().feed(data)) == ["天気", "x" * 200]


@given(st.lists(texts))
def test_texts_are_framed_as_the_library_frames_them(sent):
    assert text_frames(sent) == b"".join(Frame(Opcode.TEXT, text.encode()).serialize(mask=False) for text in sent)
