"""Tools, resources and prompts across servers.

Routes use five parts. Each is made in `daemon/wiring.py`.

| Part           | Module      | Does                                                                       |
|----------------|-------------|----------------------------------------------------------------------------|
| `Listings`     | `listings`  | Gets each server's lists, from a cache or from a process                   |
| `Catalog`      | `catalog`   | Says what a caller is offered of those lists, and under which names        |
| `CatalogCalls` | `calling`   | Runs a tool by its name in the catalog, and passes on other requests       |
| `Discovery`    | `discovery` | Shows one server's lists as the server gives them                          |
| `ToolReview`   | `review`    | Shows the operator the tools that are held back, and accepts them          |

The catalog talks to no process itself. It joins a shared process through the relay's `Connector`, like any client.
"""
