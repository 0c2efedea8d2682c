"""Gives a server the versions of Python and Node that it asks for. Either of the two is a *runtime*.

    choosing    decides which runtimes one start gets, and adds them to its image
    needs       reads what the spec, the command and the project ask for
    published   reads what an installed package asks for
    versions    ranges of versions, as Python, Poetry and npm write them
    runtime     one runtime, and how it is added to an image

A runtime comes from the first of these that has one which fits.

    inventory   the image, which is asked in a sandbox
    host        the daemon's machine, if sandboxes run its programs
    store       the backend's storage, which keeps what was downloaded
    notes       what has been found out about images, so that it is asked only once

A download runs in the daemon and not in an install's sandbox, because all servers share the result. Nothing that was
downloaded runs outside a sandbox.

    python_builds, node_builds   find, verify and unpack the makers' releases
    mirrors     the settings that say where those are
    downloads   fetches one file, as far as `install_network` allows
    archives    unpacks an archive, and copies a directory into an artifact
"""
