import torch

from piper.ir.buffer import Channel


def test_small_tensors_share_a_message_and_arrive_whole(workers):
    sent = [
        torch.tensor(2.5, dtype=torch.float64),
        torch.tensor([True, False, True]),
        torch.arange(2.0**15),
        torch.zeros(0, 3),
        torch.arange(6).view(2, 3).bfloat16(),
        torch.arange(4, dtype=torch.int16)[1::5],
        torch.tensor([1 + 2j]),
    ]

    def exchange(worker):
        channel = Channel("test", ((0, 1),), (0,))
        link = worker.links.open([channel]).get(channel)
        arrived = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in sent]
        if link is not None:
            link.receive(arrived) if link.position else link.send(sent)
        return arrived

    pool = workers(2)
    arrived = pool.call("apply", [(exchange,)] * pool.size)[1]
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)


def test_two_ranks_sum_in_place_and_out_of_place_at_any_size(workers):
    shapes = [(), (0,), (3, 5), (2**17,), (2**17 + 1,)]

    def sums(worker):
        channel = Channel("test", ((0, 1),), (0,))
        link, results = worker.links.open([channel]).get(channel), []
        for shape in shapes if link else []:
            source = torch.full(shape, 1.0 + link.position, dtype=torch.float64)
            target = torch.empty_like(source)
            link.all_reduce(source, target)
            link.all_reduce(source, source)
            parts = torch.full((2, *shape), 1.0 + link.position, dtype=torch.float64)
            if parts.numel():
                link.reduce_scatter(parts, parts[link.position])
            results.append((source, target, parts[link.position]))
        return results

    pool = workers(2)
    expected = [(torch.full(shape, 3.0, dtype=torch.float64),) * 3 for shape in shapes]
    torch.testing.assert_close(pool.call("apply", [(sums,)] * pool.size)[:2], [expected] * 2)


def test_all_to_all_takes_uneven_and_empty_parts(workers):
    rows = [[1, 0, 3], [0, 0, 0], [2, 4, 0]]

    def exchange(worker):
        channel = Channel("test", ((0, 1, 2),), (0,))
        if (link := worker.links.open([channel]).get(channel)) is None:
            return None
        sent, received = rows[link.position], [row[link.position] for row in rows]
        source = torch.arange(sum(sent)).repeat_interleave(2).view(-1, 2) + 10 * link.position
        uneven, even = source.new_empty(sum(received), 2), source.new_empty(3)
        link.all_to_all(source, uneven, sent, received)
        link.all_to_all(torch.tensor(sent), even)
        return uneven[:, 1].tolist(), even.tolist()

    pool = workers()
    assert pool.call("apply", [(exchange,)] * pool.size)[:3] == [
        ([0, 20, 21], [1, 0, 2]),
        ([22, 23, 24, 25], [0, 0, 4]),
        ([1, 2, 3], [3, 0, 0]),
    ]
