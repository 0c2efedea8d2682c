"""Installs the dependencies of a server: what to install, with which settings, and by which steps.

`boxd.provision.dependencies` decides when an install is needed, and `boxd.provision.environments` runs it. An install
has three inputs, and each has its own group of modules.

What to install is a *recipe*, which is made from the plan and from the project's files.

    recipe            makes the recipe, and the digests by which an installed environment is found again
    python, node      make the part of a recipe for each ecosystem
    node_packages     reads how the packages of a Node project relate
    node_managers     chooses between npm, pnpm and Yarn
    node_build        finds the packages that must be built after the install
    manifests         reads the project's files that decide what is installed, such as package.json
    requirements      follows what a Python manifest refers to, such as an included file or a local package
    python_locks      follows the lock files that uv does not read, such as poetry.lock
    setup             makes the part for `box.setup`
    project_indexes   finds the Python indexes that the manifests name

Where packages come from is decided by the *settings*: indexes, logins, proxies, certificates and restrictions. They
have three sources. The *host* is the daemon's user, with their variables and their files, such as ~/.npmrc. The
*operator* is `env` under [install] in boxd.toml. The *server* is the `env` of the server's spec.

    settings          collects all settings, and gives each installer its share
    sources           the three sources
    python_config     reads what one source says to uv and to pip
    python_merge      combines the three sources for uv and pip
    python_options    adds the restrictions in the command's options
    python_logins     chooses the logins for the Python indexes in use
    python_settings   holds the result, and writes it as variables and files
    index_order       adds the indexes of the command and of the project, and puts all of them in order
    npm_config        reads what one source says to npm
    npm_settings      combines the three sources for npm
    certificates      collects the certificates that the installers trust
    cutoffs           compares the dates after which a release is too new to install
    addresses         removes logins from addresses, and finds the secrets in them

Where the install runs is a sandbox, which usually reaches the network only through a gate.

    context           opens that sandbox, and runs one command in it
    python_install    installs the Python part of a recipe, with uv or pip from python_installers
    python_npm_use    keeps a Python package from running `npm install` beside its code
    setup_run         runs the setup, whose HOME setup_home carries over to the server
    node_install      the commands that install the Node part, with npm, or through node_manager_install
    npm_questions     what a dry run asks npm in their place
    reach             the rules of its gate
    default_indexes   asks uv and npm which index they use when none is set

Three rules hold throughout:

- A public index never stands in for a private one. If a setting cannot be followed, the install fails, because anyone
  can publish a package under the name of a private one.
- A login of the host's goes only to an index that the host or the operator names.
- A server can add a restriction, but cannot lift one.
"""
