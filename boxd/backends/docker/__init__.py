"""The Docker backend, whose sessions are containers. Its engine must share the daemon's kernel and disk.

A session is one container whose main process does nothing. Each server in it is an *exec*, which is Docker's word for a
further command that is started in a running container. docs/backends.md gives the reasons for the design.

These modules implement `boxd.backends.protocol`. Start with them, in this order:

    backend             DockerBackend, which checks the engine and opens sessions
    session             DockerSession, which gives each process a user and its files, launches it and kills it
    process             DockerProcess, which is one exec
    images              DockerImages, which finds, pulls and builds images

These add Debian packages to an image:

    package_images      DockerPackageImages, which names, finds and removes the results
    package_builder     the container in which they are installed, as root
    apt                 the commands that run in it

These decide what a container may do. Together they are the security boundary:

    container_config    the settings of a session's container
    seccomp             the system calls that it may make
    network             the network that it joins, if it has one
    read_only           the file systems that lie below its read-only mounts
    requirements        what an engine must be able to enforce

These are the parts of a session:

    running_container   the container, from its start until it is removed
    scripts             the shell scripts that launch, signal and kill processes in it
    host_tools          the shell for those scripts, where the image may have none
    shared_mount_dir    the host directory through which the container is given files
    stdio               the two ways for a process's stdio to travel

These give each process limits of its own:

    process_limits      which cgroup a process gets, and what the dead ones have left in memory
    cgroups             the container's cgroup, and its children
    cgroup_access       the ways to reach their files: directly, or through a helper container
    cgroup_ways         which of those ways works
    disk_meter          the helper container that measures kept HOMEs for a daemon that is not root

These do the jobs that need privileges, in short-lived containers that hold no image's code:

    one_shot            runs such a container
    helper              opens the gate's sockets in a session's network, and reads its mount table
    ownership           changes the owner of files, for a daemon that is not root
    interpreter         copies the daemon's Python for the helper
    host_programs       copies any program of the host's, with its libraries

These talk to the engine:

    engine              makes requests, and turns their failures into boxd's errors
    attached_stream     reads the output of a container or an exec
    execs               starts an exec, and finds out how it ended
"""

from boxd.backends.docker.backend import DockerBackend
from boxd.backends.docker.engine import check_engine, engine_socket, group_of_socket

__all__ = ["DockerBackend", "check_engine", "engine_socket", "group_of_socket"]
