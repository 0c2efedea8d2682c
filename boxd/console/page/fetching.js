// Chromium drops the requests that wait for a connection whenever its machine gains or loses a network interface, and
// Docker makes one for each session that has the network.

const PAUSES_MS = [50, 200, 750];

/** `fetch`, for a request that does no harm if it arrives twice. */
export async function fetchWithRetries(url, options) {
  for (const pause of PAUSES_MS) {
    try {
      return await fetch(url, options);
    } catch (error) {
      if (error.name === "AbortError") throw error;
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }
  return fetch(url, options);
}
