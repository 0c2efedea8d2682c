"""A provider gets each file that it accepts, and a note in the place of any other."""

import base64
import json

import pytest

from boxd.catalog.formats import media
from tests.support.formats import result_for, text
from tests.support.media import block, image, pdf, sound
from tests.support.providers import PROVIDERS

WITH_MEDIA = ["anthropic", "openai-responses", "gemini"]


def copies(content, result):
    """Count how often a file occurs in a result."""
    return json.dumps(result).count(base64.b64encode(content).decode())


def is_passed_on(provider, content, label="image/png"):
    """Return whether a provider gets a file. If it does not, it must get a note instead."""
    result = result_for(provider, block(content, label))
    has_note = "cannot be shown here" in json.dumps(result)
    assert copies(content, result) == (0 if has_note else 1)
    return not has_note


def test_an_error_for_anthropic_has_a_note_in_place_of_each_file():
    content = [text("No such button."), block(image("PNG"), "image/png"), block(pdf(), "application/pdf")]
    assert [each["type"] for each in result_for("anthropic", *content)["content"]] == ["text", "image", "document"]
    failed = result_for("anthropic", *content, isError=True)
    first, *notes = (each["text"] for each in failed["content"])
    assert failed["is_error"] is True
    assert first == "No such button."
    assert ["an error result can hold only text" in note for note in notes] == [True, True]


def test_an_image_of_twelve_megabytes_goes_only_to_those_that_take_it():
    large = image("PNG", 2000, 2000, compress_level=0)
    assert len(large) > 12_000_000
    (note,) = result_for("anthropic", block(large, "image/png"))["content"]
    assert "an image can have at most 3932160 bytes" in note["text"]
    assert is_passed_on("openai-responses", large)
    assert is_passed_on("gemini", large)
    assert not is_passed_on("openai-responses", large + bytes(4_000_000))


def test_anthropics_limit_on_an_image_counts_its_base64():
    largest = image("PNG").ljust(5 * 1024 * 1024 * 3 // 4, b"\0")
    assert is_passed_on("anthropic", largest)
    assert not is_passed_on("anthropic", largest + b"\0")


@pytest.mark.parametrize("provider", WITH_MEDIA)
@pytest.mark.parametrize("label", ["image/png", "image/jpg", "application/octet-stream"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("PNG", {}), ("JPEG", {}), ("JPEG", {"progressive": True}), ("WEBP", {}), ("WEBP", {"lossless": True})],
)
def test_an_image_is_labelled_as_what_its_bytes_are(provider, label, kind, options):
    result = result_for(provider, block(image(kind, **options), label))
    assert f"image/{kind.lower()}" in json.dumps(result)
    assert copies(image(kind, **options), result) == 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_an_image_for_anthropic_has_at_most_8000_pixels_a_side(kind):
    assert is_passed_on("anthropic", image(kind, 2, 8000))
    assert not is_passed_on("anthropic", image(kind, 2, 8001))
    assert not is_passed_on("anthropic", image(kind, 8001, 2))
    assert is_passed_on("openai-responses", image(kind, 2, 8001))


@pytest.mark.parametrize(("width", "given", "passed"), [(2000, 101, 100), (2001, 30, 20)])
def test_anthropic_gets_as_many_images_as_it_takes_at_their_size(width, given, passed):
    picture = image("PNG", width, 1)
    result = result_for("anthropic", *[block(picture, "image/png")] * given)
    assert copies(picture, result) == passed
    assert json.dumps(result).count("too many files") == given - passed


@pytest.mark.parametrize("provider", ["anthropic", "gemini"])
def test_files_that_together_pass_a_requests_size_leave_room_for_the_text(provider):
    picture = image("PNG", 1000, 1000, compress_level=0)
    result = result_for(provider, *[block(picture, "image/png")] * 6, text("x" * 3_000_000 + "The end."))
    assert json.dumps(result).count("the result would be too large") == 3
    assert "The end." in json.dumps(result)


@pytest.mark.parametrize("provider", WITH_MEDIA)
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
@pytest.mark.parametrize("length", [16, -100])
def test_an_image_that_is_cut_short_becomes_a_note(provider, kind, length):
    assert not is_passed_on(provider, image(kind)[:length])


def test_neither_a_thumbnail_nor_appended_data_passes_for_the_end_of_a_jpeg():
    photo = image("JPEG", 200, 200, exif=b"Exif\0\0" + image("JPEG"))
    assert is_passed_on("anthropic", photo + b"a video \xff\xda")
    assert not is_passed_on("anthropic", photo[:-100])


@pytest.mark.parametrize("provider", WITH_MEDIA)
@pytest.mark.parametrize("label", ["image/png", "audio/wav", "application/pdf"])
def test_bytes_that_are_no_media_become_a_note(provider, label):
    assert not is_passed_on(provider, b"<html>404 Not Found</html>", label)


def test_an_image_of_countless_empty_segments_is_not_read_to_its_end():
    photo = image("JPEG")
    empty_segment = b"\xff\xe1\0\2"
    assert is_passed_on("anthropic", photo[:2] + empty_segment * 100 + photo[2:])
    assert not is_passed_on("anthropic", photo[:2] + empty_segment * 500_000 + photo[2:])


def test_a_gif_goes_only_to_those_that_take_its_kind():
    assert [is_passed_on(provider, image("GIF", duration=100)) for provider in WITH_MEDIA] == [True, True, False]
    assert [is_passed_on(provider, image("GIF", frames=2)) for provider in WITH_MEDIA] == [True, False, False]


def test_audio_goes_only_to_openais_responses_and_for_twenty_minutes_at_most():
    assert [provider for provider in PROVIDERS if is_passed_on(provider, sound(), "audio/wav")] == ["openai-responses"]
    assert is_passed_on("openai-responses", sound(1200), "audio/x-wav")
    assert not is_passed_on("openai-responses", sound(1201), "audio/wav")


def test_a_pdf_has_at_most_the_pages_that_its_provider_takes():
    assert [is_passed_on(provider, pdf(101), "application/pdf") for provider in WITH_MEDIA] == [False, False, True]
    result = result_for("anthropic", *(block(pdf(pages), "application/pdf") for pages in (60, 41, 40)))
    assert [each["type"] for each in result["content"]] == ["document", "text", "document"]


@pytest.mark.parametrize(
    "content",
    [pdf(password="secret"), pdf(password=""), pdf(0), pdf()[:200]],
    ids=["locked", "encrypted", "empty", "cut"],
)
def test_a_pdf_that_cannot_be_read_becomes_a_note(content):
    assert not is_passed_on("anthropic", content, "application/pdf")


def test_a_pdf_whose_reading_never_ends_becomes_a_note(monkeypatch, tmp_path):
    stuck = tmp_path / "stuck.py"
    stuck.write_text("import signal; signal.pause()")
    monkeypatch.setattr(media, "_PAGE_COUNTER", stuck)
    monkeypatch.setattr(media, "_TIME_LIMIT_SEC", 0.2)
    assert not is_passed_on("anthropic", pdf(), "application/pdf")
