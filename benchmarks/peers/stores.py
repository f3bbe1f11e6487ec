"""Ask a store how much it holds and how durably. Each function takes the async client of the system being measured."""


async def redis_bytes(redis) -> int:
    """MEMORY USAGE over all keys, with every element counted."""
    pipeline = redis.pipeline(transaction=False)
    for key in await redis.keys():
        pipeline.memory_usage(key, samples=0)
    return sum(size or 0 for size in await pipeline.execute())


async def redis_durability(redis) -> str:
    info, settings = await redis.info("server"), await redis.config_get("append*")
    server = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    return f"{server}, " + (f"AOF {settings['appendfsync']}" if settings["appendonly"] == "yes" else "no AOF")


async def postgres_bytes(connection) -> int:
    """Tables, indexes and TOAST on disk, after compression. The write-ahead log is left out."""
    query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    return int((await (await connection.execute(query)).fetchone())[0])


async def postgres_durability(connection) -> str:
    query = "SELECT current_setting('server_version'), current_setting('synchronous_commit')"
    version, synchronous = await (await connection.execute(query)).fetchone()
    return f"Postgres {version}, synchronous_commit {synchronous}"
