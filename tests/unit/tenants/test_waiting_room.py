from boxd.api.waiting_room import WaitingRoom


class Transport:
    is_aborted = False

    def abort(self):
        self.is_aborted = True


def test_a_flood_pushes_out_its_own_oldest_connections_and_no_others():
    room = WaitingRoom(3)
    quiet, served = Transport(), Transport()
    room.enter(quiet, "quiet")
    room.enter(served, "flood")
    room.leave(served)
    flood = [Transport() for _ in range(4)]
    for transport in flood:
        room.enter(transport, "flood")
    assert [each.is_aborted for each in (quiet, served, *flood)] == [False, False, True, True, False, False]
