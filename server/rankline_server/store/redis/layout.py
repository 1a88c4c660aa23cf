"""The keys of a Redis store, and the scripts that work on them.

A script is given every key that it touches in KEYS, as Redis requires. Besides those it takes one
JSON argument and returns one value, because redis-py spends microseconds of Python on every part
of a command or a reply.
"""

from __future__ import annotations

from ..base import CHANGES_PAGE, FORMAT_VERSION, MOST_EVENTS_READ

USERS, SESSIONS = "rankline:user:", "rankline:session:"
"""Followed by the user's id, or the session's hash: events, scored by time. Each is the JSON of
[time, received, item_id, type, request_id, id]. One of version 1 ends with its writer's name."""
LOGINS = "rankline:logins:"
"""Followed by the hash of the user's id: those of the sessions that logged in as that user."""
RECEIPTS = "rankline:receipts"
"""The ids that came from an `event_id`, scored by when they may be forgotten."""
CHANGES, VERSIONS = "rankline:changes", "rankline:versions"
UNPURGED = "rankline:unpurged"
"""Rises with each erasure, and is there while Redis's own files may hold one."""
PURGES = "rankline:purges"
"""The times at which those files will hold expired sessions."""
FORMAT = "rankline:format_version"
RECEIPT_1 = "rankline:receipt:"

KEYS_A_SCAN = 1_000

# Lua's numbers cannot hold an id, so it is cut from the text.
_KEEP_RECEIPT = """
local function keep_receipt(receipts, record, expiry)
  local id = string.match(record, ',(%-?%d+)%]$')
  if id then redis.call('ZADD', receipts, 'XX', expiry, id) end
end
"""
_PUT_CHANGES = """
local function put_changes(changes)
  local now = redis.call('TIME')
  local latest = redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2]
  local version = math.max(tonumber(latest or 0), now[1] * 1000000 + now[2])
  for place, change in ipairs(changes) do
    redis.call('HSET', KEYS[1], change[1], change[2])
    redis.call('ZADD', KEYS[2], string.format('%.0f', version + place), change[1])
  end
  return string.format('%.0f', version + #changes)
end
"""

ADD = f"""{_KEEP_RECEIPT}
local writes, lifetime, receipt_expiry, purge = unpack(cjson.decode(ARGV[1]))
local counts, any_session = {{}}, false
for place, write in ipairs(writes) do
  counts[place] = 0
  for _, event in ipairs(write[1]) do
    local owner, time, record, id, anonymous = unpack(event)
    local expiry = anonymous and receipt_expiry or '+inf'
    if id == '' or redis.call('ZADD', KEYS[1], 'NX', expiry, id) == 1 then
      redis.call('ZADD', KEYS[owner], time, record)
      if anonymous then redis.call('PEXPIRE', KEYS[owner], lifetime) end
      counts[place], any_session = counts[place] + 1, any_session or anonymous
    end
  end
  for _, login in ipairs(write[2]) do
    local hash, session, user, logins = unpack(login)
    redis.call('SADD', KEYS[logins], hash)
    local events = redis.call('ZRANGE', KEYS[session], 0, -1, 'WITHSCORES')
    for at = 1, #events, 2 do
      redis.call('ZADD', KEYS[user], events[at + 1], events[at])
      keep_receipt(KEYS[1], events[at], '+inf')
    end
    redis.call('DEL', KEYS[session])
  end
end
if any_session then redis.call('ZADD', KEYS[2], purge, purge) end
return cjson.encode(counts)
"""
READ = f"""
local lists = {{}}
for place, owner in ipairs(KEYS) do
  local events = redis.call('ZRANGE', owner, -{MOST_EVENTS_READ}, -1)
  lists[place] = '[' .. table.concat(events, ',') .. ']'
end
return '[' .. table.concat(lists, ',') .. ']'
"""
PAGE = """
local start, room = unpack(cjson.decode(ARGV[1]))
local lists = {}
for place, owner in ipairs(KEYS) do
  local events = redis.call('ZRANGE', owner, start, start + room - 1)
  lists[place] = '[' .. table.concat(events, ',') .. ']'
  start, room = 0, room - #events
  if room == 0 then break end
end
return '[' .. table.concat(lists, ',') .. ']'
"""
CHANGE = f"""{_PUT_CHANGES}
put_changes(cjson.decode(ARGV[1]))
return 'null'
"""
CHANGES_AFTER = f"""
local found = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. ARGV[1], '+inf',
  'WITHSCORES', 'LIMIT', 0, {CHANGES_PAGE})
local page = {{}}
for at = 1, #found, 2 do
  page[#page + 1] = {{found[at], redis.call('HGET', KEYS[1], found[at]) or 'null', found[at + 1]}}
end
return cjson.encode(page)
"""

# A full Redis refuses a script only at its first write, and never a deletion. So each of the
# scripts below starts with one.
ERASE = f"""{_KEEP_RECEIPT}{_PUT_CHANGES}
local tombstones, hashes, receipt_expiry, most = unpack(cjson.decode(ARGV[1]))
local found = 0
for at = 6, #KEYS do
  local events = redis.call('ZRANGE', KEYS[at], 0, -1)
  found = found + redis.call('DEL', KEYS[at])
  for _, record in ipairs(events) do keep_receipt(KEYS[3], record, receipt_expiry) end
end
for _, hash in ipairs(hashes) do found = found + redis.call('SREM', KEYS[5], hash) end
local version = put_changes(tombstones)
if found > 0 then redis.call('SET', KEYS[4], version) end
return cjson.encode(redis.call('SRANDMEMBER', KEYS[5], most))
"""
DUE = """
local now, most = unpack(cjson.decode(ARGV[1]))
local expired = math.min(redis.call('ZCOUNT', KEYS[1], '-inf', now), most)
if expired > 0 then redis.call('ZREMRANGEBYRANK', KEYS[1], 0, expired - 1) end
local purge = redis.call('ZREVRANGEBYSCORE', KEYS[3], now, '-inf', 'LIMIT', 0, 1)[1]
return cjson.encode({expired, redis.call('GET', KEYS[2]) or '', purge or ''})
"""
PURGED = """
local erasure, purge = unpack(cjson.decode(ARGV[1]))
if redis.call('GET', KEYS[1]) == erasure then redis.call('DEL', KEYS[1]) end
if purge ~= '' then redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', purge) end
return 'null'
"""
MOVE_RECEIPTS = """
local now, ids = unpack(cjson.decode(ARGV[1]))
for at, id in ipairs(ids) do
  local left = redis.call('TTL', KEYS[at])
  if redis.call('DEL', KEYS[at]) == 1 then redis.call('ZADD', KEYS[#KEYS], 'NX', now + left, id) end
end
"""
SET_FORMAT = f"""
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], {FORMAT_VERSION})
if ARGV[1] == '1' then redis.call('SET', KEYS[2], 1, 'NX') end
"""
